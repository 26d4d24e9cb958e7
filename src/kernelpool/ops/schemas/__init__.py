"""Each op's Problem, apart from the op so that shape lists and winners can be read without torch."""
