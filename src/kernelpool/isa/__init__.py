"""The ISA workbench: read a kernel binary, turn it into source, check an edit and put it back.

Nothing is imported here, so that the serving path pays only for `codeobject`.
"""
