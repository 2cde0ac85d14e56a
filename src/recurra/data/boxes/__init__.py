"""Images with boxes around their objects: VOC and COCO annotations, and region proposals."""
