"""Files that released versions wrote, one folder for each format. They are never regenerated."""
