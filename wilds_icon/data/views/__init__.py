"""The plain, weak and strong views of images and texts."""
