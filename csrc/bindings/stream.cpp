// A stream, for the runtime.
#include "../stream.h"

#include <mutex>

#include "arrays.h"

namespace rondel {
namespace {

// A Stream that any thread may call: calls take turns.
class SharedStream {
 public:
  SharedStream(const std::vector<nb::object>& layers, const std::string& skip,
               const std::string& names, const Given& arrays, Index rows, const std::string& isa)
      : layers_(layers) {
    require(!layers.empty() && rows > 0, "expected at least one layer and one row");
    require(skip == "" || skip == "add" || skip == "concat", "unknown skip");
    std::vector<const Layout*> layouts;
    std::vector<std::vector<float*>> weights;
    std::vector<Arrays> parameters;
    Index used = 0;
    for (const nb::object& layer : layers) {
      const Layout& l = *layouts.emplace_back(&nb::cast<const Layout&>(layer));
      require(l.cell != Cell::program || !l.record, "a stream keeps no records");
      parameters.push_back(
          weights.emplace_back(read_parameters(l, names, arrays, used, false)).data());
      used += count_parameters(l, names);
    }
    const Skip kind = skip == "" ? Skip::none : skip == "add" ? Skip::add : Skip::concat;
    stream_.emplace(kernels_for(isa), layouts, parameters, kind, rows);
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
    require(parts.size() == stream_->state_widths.size(), "expected each part of the state");
    std::vector<float*> state;
    for (const Index width : stream_->state_widths)
      state.push_back(
          checked(parts[state.size()], "state", {stream_->layers, stream_->rows, width}));
    const nb::gil_scoped_release unlocked;
    const std::lock_guard turn(mutex_);
    in ? stream_->set_state(state.data()) : stream_->get_state(state.data());
  }

  Index output() const { return stream_->output; }
  std::vector<Index> state_widths() const { return stream_->state_widths; }

 private:
  const std::vector<nb::object> layers_;
  std::optional<Stream> stream_;
  std::mutex mutex_;
};

}  // namespace

void bind_stream(nb::module_& m) {
  nb::class_<SharedStream>(m, "Stream")
      .def(nb::init<const std::vector<nb::object>&, const std::string&, const std::string&,
                    const Given&, Index, const std::string&>(),
           "layers"_a, "skip"_a, "names"_a, "parameters"_a.noconvert(), "rows"_a, "isa"_a)
      .def_prop_ro("output_size", &SharedStream::output)
      .def_prop_ro("state_widths", &SharedStream::state_widths)
      .def("run", &SharedStream::run, "x"_a.noconvert(), "y"_a.noconvert())
      .def("copy_state", &SharedStream::copy_state, "parts"_a.noconvert(), "inwards"_a);
}

}  // namespace rondel
