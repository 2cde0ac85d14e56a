"""Goal-oriented dialogues: their files, their knowledge base, and their tensors."""
