// Layer '' with multiplier 'truncated_weight'.
localparam FORMAT = 2;
localparam G = 1;
localparam M = 2;
localparam K = 7;
localparam N = 2;
localparam X_BITS = 8;
localparam W_BITS = 8;
localparam SUM_BITS = 19;
localparam SIGNED = 1;
localparam SWAPPED = 0;
// Its arithmetic is 'truncated_weight; input_format=int8:per=row; weight_format=int8:asymmetric=true,block=4'.
`define IN_BLOCKS
localparam BLOCK = 4;
localparam BLOCKS = 2;
localparam FLOAT = 0;
