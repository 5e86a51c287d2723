"""`ppa init`: detecting what a folder or file holds, and writing a first spec for it."""
