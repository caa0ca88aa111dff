"""The commands. Each module declares its arguments, calls the library, and prints the result as text or JSON.

`command_tree.COMMAND_MODULES` lists them. `mlcli --help` imports them all, so they import Rich and the library inside
their functions.

The TypedDicts named `…Document` and `…Entry` are the schemas of `--json`. Their keys are a public interface, so each is
assigned explicitly and never derived from an attribute name.
"""
