"""Which images train and which validate. assign.py decides, with the help of the other files."""
