// An unsigned N x N multiplier that rounds each row of partial products to a multiple of 2^DROP.
module rounded_rows #(
    parameter N = 8,
    parameter DROP = 4
) (
    input [N-1:0] x,
    input [N-1:0] w,
    output [2*N-1:0] product
);
  reg [2*N-1:0] row;
  reg [2*N-DROP-1:0] sum;
  integer j;

  always @* begin
    sum = 0;
    for (j = 0; j < N; j = j + 1) begin
      row = (x & {N{w[j]}}) << j;
      sum = sum + row[2*N-1:DROP] + row[DROP-1];
    end
  end

  assign product = sum << DROP;
endmodule
