// Checks a combinational MAC against the files that approx_linear.export_vectors wrote. The ports
// of the multiplier are, in this order, the first operand, the second operand and the product.
//
//   cd vectors
//   iverilog -DMULTIPLIER=my_module -o check path/to/vectors_tb.v path/to/my_module.v
//   vvp check
//
// If the layer's accumulator is a circuit, add -DADDER=my_adder and its file. Its ports are its two
// operands and the sum. The bench itself models the integer accumulators that are built in.
//
// A multiplier on floats takes their bit patterns, and gives that of a float32.
module vectors_tb;
  `include "vectors.vh"
`ifndef MODELLED_SUM
  localparam ACCUMULATOR = "exact", CHUNK = K, TREE = 1, ADDER_BITS = 1;
`endif
`ifndef IN_BLOCKS
  localparam BLOCK = K, BLOCKS = 1, FLOAT = 0;
`endif
  localparam PRODUCT_BITS = FLOAT ? 32 : X_BITS + W_BITS;
  localparam FIRST_BITS = SWAPPED ? W_BITS : X_BITS;
  localparam MOST_SHOWN = 10;

  reg [X_BITS-1:0] x[0:G*M*K-1];
  reg [W_BITS-1:0] w[0:G*N*K-1];
  reg signed [SUM_BITS-1:0] sums[0:G*M*N*BLOCKS-1];

  reg [X_BITS-1:0] activation;
  reg [W_BITS-1:0] weight;
  wire [FIRST_BITS-1:0] first = SWAPPED ? weight : activation;
  wire [X_BITS+W_BITS-FIRST_BITS-1:0] second = SWAPPED ? activation : weight;
  wire [PRODUCT_BITS-1:0] product;
  wire signed [PRODUCT_BITS:0] extended = {SIGNED != 0 && product[PRODUCT_BITS-1], product};

  `MULTIPLIER under_test (first, second, product);

  // The adder circuit takes the low bits, and everything above them is exact. So it is enough to add
  // its error to the exact sum.
  reg [ADDER_BITS-1:0] a, b;
`ifdef ADDER
  wire [ADDER_OUTPUT_BITS-1:0] out;
  `ADDER adder_under_test (ADDER_SWAPPED ? b : a, ADDER_SWAPPED ? a : b, out);
  wire signed [ADDER_BITS-1:0] without_carry = out - a - b;
  wire signed [ADDER_BITS+2:0] of_unsigned = out - a - b;
  wire signed [ADDER_BITS+2:0] of_signed = $signed(out) - $signed(a) - $signed(b);
  wire signed [ADDER_BITS+2:0] error =
      ADDER_OUTPUT_BITS == ADDER_BITS ? without_carry : ADDER_SIGNED ? of_signed : of_unsigned;
`else
  wire signed [1:0] error = 0;
`endif

  localparam signed [127:0] SPAN = 128'sd1 << ADDER_BITS, LEAST = SIGNED ? -SPAN / 2 : 0;

  task add(input signed [127:0] s, input signed [127:0] p, output signed [127:0] next);
    begin
      a = s;
      b = p;
      #1 next = s + p;
      if (ACCUMULATOR == "circuit") next = next + error;
      if (ACCUMULATOR == "wrap") next = ((next - LEAST) & (SPAN - 1)) + LEAST;
      if (ACCUMULATOR == "saturate")
        next = next < LEAST ? LEAST : next >= LEAST + SPAN ? LEAST + SPAN - 1 : next;
      if (ACCUMULATOR == "loa") begin
        next = (s >>> ADDER_BITS) + (p >>> ADDER_BITS) + ((s & p) >>> (ADDER_BITS - 1) & 128'sd1);
        next = next << ADDER_BITS | (a | b);
      end
    end
  endtask

  // The value of a float32's bit pattern.
  function real value(input [31:0] bits);
    integer exponent;
    begin
      exponent = bits[30:23] == 0 ? 1 : bits[30:23];
      value = {bits[30:23] != 0, bits[22:0]};
      value = (bits[31] ? -value : value) * $pow(2.0, exponent - 150.0);
    end
  endfunction

  function real magnitude(input real number);
    magnitude = number < 0 ? -number : number;
  endfunction

  reg signed [127:0] sum, chunk, terms[0:TREE-1];
  reg signed [SUM_BITS-1:0] expected;
  real float_sum, slack;
  reg is_right;
  integer g, m, n, block, length, k, i, width, wrong;

  task multiply(input integer at);
    begin
      activation = x[(g*M+m)*K+block*BLOCK+at];
      weight = w[(g*N+n)*K+block*BLOCK+at];
      #1;
    end
  endtask

  // In both checks, a file that is missing or short leaves unknown bits, which must not pass.
  task check_integers;
    begin
      sum = 0;
      chunk = 0;
      for (k = 0; k < length; k = k + TREE) begin
        for (i = 0; i < TREE; i = i + 1) begin
          multiply(k + i);
          terms[i] = k + i < length ? extended : 0;
        end
        for (width = TREE / 2; width > 0; width = width / 2)
          for (i = 0; i < width; i = i + 1) add(terms[2*i], terms[2*i+1], terms[i]);
        add(chunk, terms[0], chunk);
        if ((k + TREE) % CHUNK == 0 || k + TREE >= length) begin
          sum = sum + chunk;
          chunk = 0;
        end
      end
      is_right = (sum == expected) === 1'b1;
      if (!is_right && wrong < MOST_SHOWN)
        $display("sum [%0d][%0d][%0d][%0d] is %0d, expected %0d", g, m, n, block, sum, expected);
    end
  endtask

  // The file has a float64 sum in any order, rounded to float32.
  task check_floats;
    begin
      float_sum = 0;
      slack = magnitude(value(expected)) * $pow(2.0, -24.0) + $pow(2.0, -150.0);
      is_right = ^expected !== 1'bx;
      for (k = 0; k < length; k = k + 1) begin
        multiply(k);
        is_right = is_right && ^product !== 1'bx;
        float_sum = float_sum + value(product);
        slack = slack + magnitude(value(product)) * length * $pow(2.0, -52.0);
      end
      is_right = is_right && magnitude(float_sum - value(expected)) <= slack;
      if (!is_right && wrong < MOST_SHOWN)
        $display("sum [%0d][%0d][%0d][%0d] is %.9g, expected %.9g", g, m, n, block, float_sum,
                 value(expected));
    end
  endtask

  initial begin
    if (FORMAT > 2) $fatal(1, "the vectors have format %0d, and this bench reads up to 2", FORMAT);
    if (ACCUMULATOR == "float") $fatal(1, "the sums are floats; add your own adder to this bench");
`ifndef ADDER
    if (ACCUMULATOR == "circuit") $fatal(1, "the sums went through an adder; pass -DADDER=module");
`endif
    $readmemh("x.hex", x);
    $readmemh("w.hex", w);
    $readmemh("sums.hex", sums);
    wrong = 0;
    for (g = 0; g < G; g = g + 1)
      for (m = 0; m < M; m = m + 1)
        for (n = 0; n < N; n = n + 1)
          for (block = 0; block < BLOCKS; block = block + 1) begin
            length = block < BLOCKS - 1 ? BLOCK : K - block * BLOCK;
            expected = sums[((g*M+m)*N+n)*BLOCKS+block];
            if (FLOAT) check_floats;
            else check_integers;
            wrong = wrong + !is_right;
          end
    if (wrong != 0) $fatal(1, "FAIL: %0d of %0d sums differ", wrong, G * M * N * BLOCKS);
    $display("PASS: %0d sums of %0d products each", G * M * N * BLOCKS, BLOCK);
    $finish;
  end
endmodule
