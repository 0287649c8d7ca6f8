"""What a function reads from outside its arguments."""
