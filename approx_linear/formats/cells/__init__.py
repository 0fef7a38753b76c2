"""Standard cells: their libraries, and the area, delay and energy of a netlist of them."""
