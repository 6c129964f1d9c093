"""What runs a saved model, from raw inputs to answers, with no torch.

The workbench itself runs on this package, and copies it whole into each folder that it saves. So its imports are
relative, and none leads out of it.
"""
