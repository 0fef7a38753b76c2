// Layer '' with multiplier 'truncated_weight'.
localparam FORMAT = 2;
localparam G = 1;
localparam M = 2;
localparam K = 5;
localparam N = 2;
localparam X_BITS = 8;
localparam W_BITS = 8;
localparam SUM_BITS = 20;
localparam SIGNED = 1;
localparam SWAPPED = 0;
// Its sums went through Adder('lower_or_adder:chunk=4,tree=2', 8 bits, unsigned).
`define MODELLED_SUM
localparam ACCUMULATOR = "circuit";
localparam CHUNK = 4;
localparam TREE = 2;
localparam ADDER_BITS = 8;
localparam ADDER_OUTPUT_BITS = 9;
localparam ADDER_SIGNED = 0;
localparam ADDER_SWAPPED = 0;
