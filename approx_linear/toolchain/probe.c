// Appended to a model to make a program that calls it on every pair from two lists of operands.
// The text is not preprocessed. Before it stand the types al_first and al_second of the model's
// parameters, and al_model, which calls the model.

// The start of a file that this program and its parent both map. The operands follow, and then
// room for the products. An operand or a product of a floating type is held as a double.
struct al_exchange {
  long long rows;
  long long columns;
  volatile long long done;  // Tells the parent which pair crashed or hung.
  long long keeps_state;
  long long types[3][3];  // Of the parameters and the result: bits, is signed, is floating.
};

union al_number {
  long long integer;
  double real;
};

// Declared under names of their own, so that they cannot clash with the model's declarations.
extern int al_open(const char*, int, ...) __asm__("open");
extern long al_lseek(int, long, int) __asm__("lseek");
extern void* al_mmap(void*, unsigned long, int, int, int, long) __asm__("mmap");
extern const volatile char al_data_begin[] __asm__("__data_start");
extern const volatile char al_data_end[] __asm__("_end");

enum { kAlReadWrite = 2, kAlFromEnd = 2, kAlMapReadWrite = 3, kAlMapShared = 1 };

typedef __typeof__(al_model(0, 0)) al_result;

// Changes when the model writes to a static or global variable.
static unsigned long long al_hash_of_statics(void) {
  unsigned long long hash = 0;
  for (const volatile char* byte = al_data_begin; byte != al_data_end; ++byte) {
    hash = (hash * 1099511628211ULL) + (unsigned char)*byte;
  }
  return hash;
}

static void al_describe(long long* type, int bytes, int is_signed, int is_floating) {
  type[0] = 8 * bytes;
  type[1] = is_signed;
  type[2] = is_floating;
}

int main(int count, char** arguments) {
  const int file = al_open(arguments[count - 1], kAlReadWrite);
  struct al_exchange* exchange = (struct al_exchange*)al_mmap(
      0, al_lseek(file, 0, kAlFromEnd), kAlMapReadWrite, kAlMapShared, file, 0);
  long long (*types)[3] = exchange->types;
  al_describe(types[0], sizeof(al_first), (al_first)-1 < 0, (al_first)0.5 == 0.5);
  al_describe(types[1], sizeof(al_second), (al_second)-1 < 0, (al_second)0.5 == 0.5);
  al_describe(types[2], sizeof(al_result), (al_result)-1 < 0, (al_result)0.5 == 0.5);

  const union al_number* x = (const union al_number*)(exchange + 1);
  const union al_number* w = x + exchange->rows;
  union al_number* products = (union al_number*)w + exchange->columns;
  unsigned long long after_first = 0;
  for (long long i = 0; i < exchange->rows; ++i) {
    for (long long j = 0; j < exchange->columns; ++j) {
      const al_result product =
          al_model(types[0][2] ? (al_first)x[i].real : (al_first)x[i].integer,
                   types[1][2] ? (al_second)w[j].real : (al_second)w[j].integer);
      if (types[2][2]) {
        products->real = product;
      } else {
        products->integer = product;
      }
      ++products;
      if (++exchange->done == 1) {
        after_first = al_hash_of_statics();
      }
    }
  }
  exchange->keeps_state = al_hash_of_statics() != after_first;
  return 0;
}
