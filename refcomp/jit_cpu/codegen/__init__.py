"""From a plan of lowered funcs to LLVM IR, and from that to machine code."""
