// The Python module. Every array's shape is checked here before a kernel sees its pointer.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <span>
#include <string_view>

#include "isa.h"
#include "scratch.h"
#include "stream.h"
#include "threads.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace rondel {
namespace {

template <class T>
using Dense = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
using Floats = Dense<float>;
using Strided = nb::ndarray<float, nb::device::cpu>;
using Arrays = std::vector<std::optional<Floats>>;
using Shape = std::span<const Index>;

void require(bool condition, const char* message) {
  if (!condition) throw nb::value_error(message);
}

std::string to_text(Shape shape) {
  std::string text;
  for (Index size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

template <class Array>
auto* checked(const Array& array, const char* name, std::initializer_list<Index> expected) {
  const Shape got(array.shape_ptr(), array.ndim());
  if (!std::ranges::equal(got, expected))
    require(false,
            (name + std::string(": expected shape ") + to_text(expected) + ", got " + to_text(got))
                .c_str());
  return array.data();
}

const Kernels& kernels_for(const std::string& name) {
  for (const Isa& isa : supported_isas())
    if (isa.name == name) return *isa.kernels;
  throw nb::value_error(("this processor does not run " + name).c_str());
}

Team make_team(Index threads, std::uintptr_t parallel_for) {
  if (threads <= 1 || !parallel_for) return {};
  return {reinterpret_cast<ParallelFor>(parallel_for), threads};
}

Layout make_layout(const std::string& cell, Index input, Index hidden, Index projection,
                   bool normed) {
  static const std::map<std::string, Cell> cells = {{"rnn_tanh", Cell::rnn_tanh},
                                                    {"rnn_relu", Cell::rnn_relu},
                                                    {"lstm", Cell::lstm},
                                                    {"gru", Cell::gru},
                                                    {"gru_cho", Cell::gru_cho}};
  require(cells.contains(cell), "unknown cell");
  require(input > 0 && hidden > 0 && projection >= 0, "sizes must be positive");
  require(projection == 0 || cell == "lstm", "only an LSTM has a projection");
  require(!normed || cell != "gru_cho", "Cho's GRU has no layer norm");
  return Layout(cells.at(cell), input, hidden, projection, normed);
}

// `arrays` are sets of parameters, each in the order of `names`, which spaces separate.
Index count_names(std::string_view names) { return 1 + std::ranges::count(names, ' '); }

Index sets(std::string_view names, const Arrays& arrays) {
  require(arrays.size() % count_names(names) == 0, "expected whole sets of parameters");
  return arrays.size() / count_names(names);
}

// Gradients may leave out any parameter; the parameters themselves only the biases.
Parameters read_parameters(const Layout& l, std::string_view names, const Arrays& arrays, Index set,
                           bool gradients) {
  const auto get = [&](const char* name, bool needed,
                       std::initializer_list<Index> shape) -> float* {
    if (const auto at = names.find(name); at != names.npos) {
      const Index place = set * count_names(names) + count_names(names.substr(0, at)) - 1;
      if (arrays[place]) return checked(*arrays[place], name, shape);
    }
    if (needed && !gradients) require(false, (name + std::string(" is missing")).c_str());
    return nullptr;
  };
  const Index rows = l.gates * l.hidden;
  const bool normed_c = l.normed && l.cell == Cell::lstm;
  return {get("weight_ih", true, {rows, l.input}),
          get("weight_hh", true, {rows, l.output}),
          get("bias_ih", false, {rows}),
          get("bias_hh", false, {rows}),
          get("weight_hr", l.projected, {l.output, l.hidden}),
          get("norm_ih", l.normed, {rows}),
          get("norm_hh", l.normed, {rows}),
          get("norm_c", normed_c, {l.hidden}),
          get("norm_c_bias", normed_c, {l.hidden})};
}

State read_state(const Layout& l, const std::vector<Floats>& parts, Index count, Index rows) {
  const bool lstm = l.cell == Cell::lstm;
  require(parts.size() == (lstm ? 2u : 1u), "an LSTM's state has two parts, the others' one");
  return {checked(parts[0], "h", {count, rows, l.output}),
          lstm ? checked(parts[1], "c", {count, rows, l.hidden}) : nullptr};
}

// One layer's inputs, checked. It borrows the arrays, and lives only as long as the call.
class Pass {
 public:
  Pass(const Layout& layout, std::string names, Arrays parameters, Strided x, Index rows,
       std::optional<Dense<const Index>> lengths, std::optional<Dense<const Index>> batch_sizes,
       std::optional<Dense<const bool>> resets, std::optional<Floats> masks,
       std::optional<Floats> saved, bool recompute, const std::string& isa, Index threads,
       std::uintptr_t parallel_for)
      : kernels_(kernels_for(isa)),
        call_{.layout = layout},
        names_(std::move(names)),
        parameters_(std::move(parameters)),
        x_(x),
        resets_(resets),
        masks_(masks),
        saved_(saved) {
    Call& c = call_;
    c.directions = sets(names_, parameters_);
    require(c.directions == 1 || c.directions == 2, "expected one or two directions");
    require(rows >= 0 && x.ndim() > 0, "expected a sequence");
    require(!batch_sizes || !(lengths || resets), "a packed sequence takes no lengths or resets");
    c.rows = rows;
    c.steps = x.shape(0);
    if (batch_sizes) read_batch_sizes(*batch_sizes);
    if (lengths) {
      const Index* values = checked(*lengths, "lengths", {rows});
      lengths_.assign(values, values + rows);
      for (Index n : lengths_) require(0 <= n && n <= c.steps, "a length is out of range");
    }
    c.lengths = lengths_.empty() ? nullptr : lengths_.data();
    c.x = sequence(x, "input", layout.input);
    for (Index d = 0; d < c.directions; ++d)
      c.parameters[d] = read_parameters(layout, names_, parameters_, d, false);
    if (resets) c.resets = checked(*resets, "resets", {c.steps, rows});
    if (masks) c.masks = checked(*masks, "masks", {c.directions, rows, layout.output});
    if (saved) {
      const Index frames = batch_sizes ? starts_.back() : c.steps * rows;
      c.saved_size = recompute ? ceil_div(c.steps, kCheckpointSteps) * rows * layout.state
                               : frames * layout.record;
      c.saved = checked(*saved, "saved", {c.directions, c.saved_size});
      c.recompute = recompute;
    }
    c.team = make_team(threads, parallel_for);
  }

  void forward(const std::vector<Floats>& initial, const Floats& y,
               const std::vector<Floats>& final) const {
    const State before = state(initial), after = state(final);
    const Sequence out = sequence(y, "output", call_.directions * call_.layout.output);
    const nb::gil_scoped_release unlocked;
    const FlushDenormals flush;
    advise_huge_pages(y.data(), y.nbytes());
    kernels_.forward(call_, before, out, after);
  }

  void backward(const Strided& dy, const std::vector<Floats>& d_final,
                const std::vector<Floats>& d_initial, const std::vector<Floats>& dx,
                const Arrays& d_parameters) const {
    const Layout& l = call_.layout;
    require(saved_.has_value(), "backward needs what forward saved");
    require(d_parameters.size() == parameters_.size(), "expected gradients for each direction");
    require(dx.empty() || std::ssize(dx) == call_.directions, "expected one dx for each direction");
    Gradients g{sequence(dy, "output gradient", call_.directions * l.output), state(d_final),
                state(d_initial)};
    for (Index d = 0; d < call_.directions; ++d) {
      g.parameters[d] = read_parameters(l, names_, d_parameters, d, true);
      if (dx.empty()) continue;
      g.x[d] = sequence(dx[d], "input gradient", l.input);
      advise_huge_pages(dx[d].data(), dx[d].nbytes());
    }
    const nb::gil_scoped_release unlocked;
    const FlushDenormals flush;
    kernels_.backward(call_, g);
  }

 private:
  void read_batch_sizes(const Dense<const Index>& batch_sizes) {
    call_.steps = batch_sizes.size();
    const Index* sizes = checked(batch_sizes, "batch_sizes", {call_.steps});
    starts_.assign(1, 0);
    lengths_.assign(call_.rows, 0);
    for (Index t = 0, previous = call_.rows; t < call_.steps; previous = sizes[t++]) {
      require(0 <= sizes[t] && sizes[t] <= previous, "batch_sizes must not increase");
      starts_.push_back(starts_.back() + sizes[t]);
      std::fill_n(lengths_.begin(), sizes[t], t + 1);
    }
  }

  template <class Array>
  Sequence sequence(const Array& a, const char* name, Index width) const {
    if (starts_.empty()) {
      float* data = checked(a, name, {call_.steps, call_.rows, width});
      return {data, a.stride(0), a.stride(1), a.stride(2), nullptr};
    }
    float* data = checked(a, name, {starts_.back(), width});
    return {data, 0, a.stride(0), a.stride(1), starts_.data()};
  }

  State state(const std::vector<Floats>& parts) const {
    return read_state(call_.layout, parts, call_.directions, call_.rows);
  }

  const Kernels& kernels_;
  Call call_;
  std::vector<Index> lengths_, starts_;
  // Held so that the pointers in call_ stay valid.
  std::string names_;
  Arrays parameters_;
  Strided x_;
  std::optional<Dense<const bool>> resets_;
  std::optional<Floats> masks_, saved_;
};

double cross_entropy(const Floats& y, const Floats& weight, const Floats& bias,
                     const Dense<const Index>& targets, float smoothing,
                     const std::vector<Floats>& gradients, const std::string& isa, Index threads,
                     std::uintptr_t parallel_for) {
  const Index rows = targets.size(), tokens = bias.size(), depth = weight.size() / most(tokens, 1);
  require(depth > 0 && (gradients.empty() || gradients.size() == 3), "expected an output layer");
  Entropy e{checked(y, "y", {rows, depth}),
            checked(bias, "bias", {tokens}),
            {checked(weight, "weight", {tokens, depth}), 1, tokens, depth},
            checked(targets, "targets", {rows}),
            rows,
            smoothing};
  for (Index i = 0; i < rows; ++i)
    require(0 <= e.targets[i] && e.targets[i] < tokens, "a target is out of range");
  if (!gradients.empty()) {
    e.dy = checked(gradients[0], "dy", {rows, depth});
    e.d_weight = checked(gradients[1], "d_weight", {tokens, depth});
    e.d_bias = checked(gradients[2], "d_bias", {tokens});
  }
  e.team = make_team(threads, parallel_for);
  const Kernels& kernels = kernels_for(isa);
  const nb::gil_scoped_release unlocked;
  const FlushDenormals flush;
  return kernels.cross_entropy(e);
}

// A Stream that any thread may call: calls take turns.
class SharedStream {
 public:
  SharedStream(const std::string& cell, Index input, Index hidden, Index projection, bool normed,
               const std::string& skip, const std::string& names, const Arrays& arrays, Index rows,
               const std::string& isa) {
    require(!arrays.empty() && rows > 0, "expected at least one layer and one row");
    require(skip == "" || skip == "add" || skip == "concat", "unknown skip");
    std::vector<Layout> layouts;
    std::vector<Parameters> parameters;
    for (Index i = 0; i < sets(names, arrays); ++i) {
      const Layout& l = layouts.emplace_back(make_layout(cell, input, hidden, projection, normed));
      parameters.push_back(read_parameters(l, names, arrays, i, false));
      input = l.output * (skip == "concat" ? layouts.size() : 1);
    }
    stream_.emplace(kernels_for(isa), layouts, parameters,
                    skip == ""      ? Skip::none
                    : skip == "add" ? Skip::add
                                    : Skip::concat,
                    rows);
  }

  // Both arrays are taken as flat runs of frames.
  void run(const Dense<const float>& x, const Floats& y) {
    const Index frames = x.size() / stream_->input, steps = frames / stream_->rows;
    require(
        x.size() == steps * stream_->rows * stream_->input && y.size() == frames * stream_->output,
        "expected whole steps of input, and room for their output");
    const nb::gil_scoped_release unlocked;
    const std::lock_guard turn(mutex_);
    stream_->run(x.data(), steps, y.data());
  }

  void copy_state(const std::vector<Floats>& parts, bool in) {
    const State state = read_state(stream_->layout(), parts, stream_->layers, stream_->rows);
    const nb::gil_scoped_release unlocked;
    const std::lock_guard turn(mutex_);
    in ? stream_->set_state(state) : stream_->get_state(state);
  }

 private:
  std::optional<Stream> stream_;
  std::mutex mutex_;
};

}  // namespace
}  // namespace rondel

NB_MODULE(_core, m) {
  using namespace rondel;
  m.attr("CHECKPOINT_STEPS") = kCheckpointSteps;
  m.def("poison_scratch", &poison_scratch, "on"_a);
  m.def("lend", [](std::size_t rows, std::size_t floats) {
    require(rows <= 2 && floats < std::size_t{1} << 56, "expected the size of a layer's records");
    void* data = lend(rows * floats * sizeof(float));
    return nb::ndarray<float>(data, {rows, floats}, nb::capsule(data, take_back));
  });
  m.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const Isa& isa : supported_isas()) names.push_back(isa.name);
    return names;
  });

  m.def("cross_entropy", &cross_entropy, "y"_a.noconvert(), "weight"_a.noconvert(),
        "bias"_a.noconvert(), "targets"_a.noconvert(), "smoothing"_a, "gradients"_a.noconvert(),
        "isa"_a, "threads"_a, "parallel_for"_a);

  nb::class_<Layout>(m, "Layout")
      .def(nb::new_(&make_layout), "cell"_a, "input"_a, "hidden"_a, "projection"_a, "normed"_a)
      .def_ro("state", &Layout::state)
      .def_ro("record", &Layout::record);

  nb::class_<Pass>(m, "Pass")
      .def(nb::init<const Layout&, std::string, Arrays, Strided, Index,
                    std::optional<Dense<const Index>>, std::optional<Dense<const Index>>,
                    std::optional<Dense<const bool>>, std::optional<Floats>, std::optional<Floats>,
                    bool, const std::string&, Index, std::uintptr_t>(),
           "layout"_a, "names"_a, "parameters"_a.noconvert(), "x"_a.noconvert(), "rows"_a,
           "lengths"_a.noconvert().none(), "batch_sizes"_a.noconvert().none(),
           "resets"_a.noconvert().none(), "masks"_a.noconvert().none(),
           "saved"_a.noconvert().none(), "recompute"_a, "isa"_a, "threads"_a, "parallel_for"_a)
      .def("forward", &Pass::forward, "initial"_a.noconvert(), "y"_a.noconvert(),
           "final"_a.noconvert())
      .def("backward", &Pass::backward, "dy"_a.noconvert(), "d_final"_a.noconvert(),
           "d_initial"_a.noconvert(), "dx"_a.noconvert(), "d_parameters"_a.noconvert());

  nb::class_<SharedStream>(m, "Stream")
      .def(nb::init<const std::string&, Index, Index, Index, bool, const std::string&,
                    const std::string&, const Arrays&, Index, const std::string&>(),
           "cell"_a, "input"_a, "hidden"_a, "projection"_a, "normed"_a, "skip"_a, "names"_a,
           "parameters"_a.noconvert(), "rows"_a, "isa"_a)
      .def("run", &SharedStream::run, "x"_a.noconvert(), "y"_a.noconvert())
      .def("copy_state", &SharedStream::copy_state, "parts"_a.noconvert(), "inwards"_a);
}
