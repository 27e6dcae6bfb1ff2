"""The protocol as other implementations can use it: its models, its vectors and their checkers."""
