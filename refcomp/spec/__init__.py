"""What programs are: types, the loop IR, graphs, operators, instructions and their text form."""
