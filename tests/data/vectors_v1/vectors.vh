// Layer '' with multiplier 'truncated_weight'.
localparam FORMAT = 1;
localparam G = 1;
localparam M = 2;
localparam K = 3;
localparam N = 2;
localparam X_BITS = 8;
localparam W_BITS = 8;
localparam SUM_BITS = 19;
localparam SIGNED = 1;
localparam SWAPPED = 0;
