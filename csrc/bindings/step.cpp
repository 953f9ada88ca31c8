// One step of a hand-written cell, with as little around it as will do.
#include "../threads.h"
#include "packed.h"

namespace rondel {
namespace {

using Optional = std::optional<Floats>;

// Of torch's cells. The arrays of a call are x, h, c, weight_ih, weight_hh, bias_ih and bias_hh;
// the state and the biases may be None.
class Step {
 public:
  Step(const CellLayout& layout, const std::string& isa, std::uintptr_t parallel_for)
      : layout_(layout), kernels_(kernels_for(isa)), parallel_for_(parallel_for) {
    require(layout.stages == 1 && !layout.normed, "expected one of torch's cells");
  }

  void forward(const Given& given, const Floats& h, const Optional& c, const Optional& saved,
               Index threads, const Packed* packed) const {
    require(!packed || (&packed->layout == &layout_ && &packed->kernels == &kernels_ &&
                        packed->directions == 1 && !saved),
            "packed weights serve their own layout and instruction set, and only forward");
    Operands in = read(given, rows_of(given), packed);
    float* final[] = {state(h, in.rows), state(c, in.rows)};
    Call call = make_call(in, saved, threads);
    if (packed) packed->serve(call);
    const Sequence y{};
    const nb::gil_scoped_release unlocked;
    const FlushDenormals flush;
    kernels_.forward(call, {in.state, final, &y});
  }

  // `wanted` has the gradients of x, h and c, and of the two products' results.
  void backward(const Given& given, const Floats& saved, const Given& d_state, const Given& wanted,
                Index threads) const {
    require(d_state.size() == layout_.carried.size() && d_state[0] && wanted.size() == 5,
            "expected a cell's gradients");
    Operands in = read(given, rows_of(given), false);
    Operands out = read({wanted.begin(), wanted.begin() + 3}, in.rows, true);
    const Sequence dy{state(d_state[0], in.rows), 0, layout_.hidden, 1, nullptr};
    float* d_final[] = {nullptr, d_state.size() > 1 ? state(d_state[1], in.rows) : nullptr};
    Gradients g{&dy, d_final, out.state, {&out.x}, {out.parameters}};
    const Index units = layout_.gates * layout_.hidden;
    for (Index k = 0; k < 2; ++k)
      if (wanted[3 + k])
        g.products[k] = {checked(*wanted[3 + k], "gates", {in.rows, units}), 0, units, 1, nullptr};
    const Call call = make_call(in, saved, threads);
    const nb::gil_scoped_release unlocked;
    const FlushDenormals flush;
    kernels_.backward(call, g);
  }

 private:
  struct Operands {
    Index rows;
    Sequence x;
    float *state[2], *parameters[9];
  };

  static Index rows_of(const Given& given) {
    require(!given.empty() && given[0] && given[0]->ndim() == 2, "expected rows of input");
    return given[0]->shape(0);
  }

  float* state(const Optional& part, Index rows) const {
    return part ? checked(*part, "state", {rows, layout_.hidden}) : nullptr;
  }

  Operands read(const Given& a, Index rows, bool optional) const {
    require(a.size() >= 3 && (optional || (a.size() >= 5 && a[3] && a[4])),
            "expected a cell's arrays");
    const Index units = layout_.gates * layout_.hidden;
    const auto get = [&](Index k, std::initializer_list<Index> shape) {
      return k < Index(a.size()) && a[k] ? checked(*a[k], "a cell's array", shape) : nullptr;
    };
    return {rows,
            {get(0, {rows, layout_.input}), 0, layout_.input, 1, nullptr},
            {state(a[1], rows), state(a[2], rows)},
            {get(3, {units, layout_.input}), get(4, {units, layout_.hidden}), get(5, {units}),
             get(6, {units})}};
  }

  Call make_call(const Operands& in, const Optional& saved, Index threads) const {
    const Index size = in.rows * layout_.record;
    return {.layout = layout_,
            .directions = 1,
            .steps = 1,
            .rows = in.rows,
            .parameters = {in.parameters},
            .x = &in.x,
            .saved = saved ? checked(*saved, "saved", {size}) : nullptr,
            .saved_size = size,
            .team = make_team(threads, parallel_for_)};
  }

  const CellLayout& layout_;
  const Kernels& kernels_;
  const std::uintptr_t parallel_for_;
};

}  // namespace

void bind_step(nb::module_& m) {
  nb::class_<Step>(m, "Step")
      .def(nb::init<const CellLayout&, const std::string&, std::uintptr_t>(), "layout"_a, "isa"_a,
           "parallel_for"_a, nb::keep_alive<1, 2>())
      .def("forward", &Step::forward, "given"_a.noconvert(), "h"_a.noconvert(),
           "c"_a.noconvert().none(), "saved"_a.noconvert().none(), "threads"_a, "packed"_a.none())
      .def("backward", &Step::backward, "given"_a.noconvert(), "saved"_a.noconvert(),
           "d_state"_a.noconvert(), "wanted"_a.noconvert(), "threads"_a);
}

}  // namespace rondel
