"""The built-in ops, a module for each family. Each op has its options and its code in one class."""
