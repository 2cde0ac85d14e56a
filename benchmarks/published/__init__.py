"""`recurra.accelerate` on published models, imported unedited from their packages."""
