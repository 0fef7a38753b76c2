// An 8-bit adder that ORs its three low columns, and takes the AND of the third as their carry.
module lower_or_adder (
    input [7:0] a,
    input [7:0] b,
    output [8:0] sum
);
  assign sum[2:0] = a[2:0] | b[2:0];
  assign sum[8:3] = a[7:3] + b[7:3] + (a[2] & b[2]);
endmodule
