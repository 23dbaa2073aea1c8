"""What all back ends' default rules share. It is written with the public primitives, and is not trusted."""
