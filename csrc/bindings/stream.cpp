// What the runtime's streams of one model share.
#include "../stream.h"

#include <memory>
#include <mutex>

#include "packed.h"

namespace rondel {
namespace {

// The packed layers, and working memory for as many calls as have ever run at once. Each call
// brings its own state.
class Stack {
 public:
  Stack(const std::vector<nb::object>& layers, const std::string& skip, Index rows)
      : owners_(layers) {
    require(!layers.empty() && rows > 0, "expected at least one layer and one row");
    require(skip == "" || skip == "add" || skip == "concat", "unknown skip");
    skip_ = skip == "" ? Skip::none : skip == "add" ? Skip::add : Skip::concat;
    for (const nb::object& layer : layers) {
      const Packed& packed = nb::cast<const Packed&>(layer);
      require(packed.layout.cell != Cell::program || !packed.layout.record,
              "a stream keeps no records");
      require(packed.directions == 1 && (!kernels_ || kernels_ == &packed.kernels),
              "expected layers of one direction and one instruction set");
      kernels_ = &packed.kernels;
      packed.serve(calls_.emplace_back(Call{.layout = packed.layout, .rows = rows}));
    }
    first_ = idle_.emplace_back(std::make_unique<Stream>(*kernels_, calls_, skip_)).get();
    require(first_->state_size > 0 && first_->input > 0, "expected an input and a state");
  }

  // The arrays are taken as flat. The size of the state says how many rows take the steps.
  void run(const Dense<const float>& x, const Floats& y, const Floats& state) {
    const Stream& sizes = *first_;
    const Index rows = state.size() / sizes.state_size, frames = x.size() / sizes.input;
    const Index steps = frames / most(rows, 1);
    require(rows <= sizes.most_rows && state.size() == rows * sizes.state_size,
            "expected the whole state of some rows");
    require(x.size() == steps * rows * sizes.input && y.size() == frames * sizes.output,
            "expected whole steps of input, and room for their output");
    const nb::gil_scoped_release unlocked;
    std::unique_ptr<Stream> stream = take();
    stream->run(x.data(), steps, rows, y.data(), state.data());
    const std::lock_guard turn(mutex_);
    idle_.push_back(std::move(stream));
  }

 private:
  std::unique_ptr<Stream> take() {
    const std::lock_guard turn(mutex_);
    if (idle_.empty()) return std::make_unique<Stream>(*kernels_, calls_, skip_);
    std::unique_ptr<Stream> stream = std::move(idle_.back());
    idle_.pop_back();
    return stream;
  }

  const std::vector<nb::object> owners_;
  const Kernels* kernels_ = nullptr;
  std::vector<Call> calls_;
  Skip skip_;
  std::vector<std::unique_ptr<Stream>> idle_;
  const Stream* first_;  // for its sizes
  std::mutex mutex_;
};

}  // namespace

void bind_stream(nb::module_& m) {
  nb::class_<Stack>(m, "Stack")
      .def(nb::init<const std::vector<nb::object>&, const std::string&, Index>(), "layers"_a,
           "skip"_a, "rows"_a)
      .def("run", &Stack::run, "x"_a.noconvert(), "y"_a.noconvert(), "state"_a.noconvert());
}

}  // namespace rondel
