"""The user's side of the machine: the terminal, files, installed plug-ins, typed units and error messages."""
