"""The suite that every operator, primitive, pass, instruction and back end must pass."""
