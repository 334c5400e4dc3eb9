"""With this file here, pytest lets both engines' tests import checkpoints.py."""
