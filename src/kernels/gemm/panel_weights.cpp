#include "kernels/gemm/panel_weights.h"

#include <array>
#include <cstring>

#include "core/format.h"

namespace kiln::kernels {

namespace {

// Calls `body(copy)`, where `copy(from, position, to, position)` moves one number of this many bits.
template <class Body>
void with_copy_of(int bits, const Body& body) {
  const auto whole = [&]<class T>(T) {
    body([](const std::byte* from, int64_t i, std::byte* to, int64_t j) {
      constexpr int64_t kBytes = sizeof(T);  // signed, since flipped taps have negative positions
      std::memcpy(to + j * kBytes, from + i * kBytes, sizeof(T));
    });
  };
  if (bits == 32) return whole(uint32_t{});
  if (bits == 16) return whole(uint16_t{});
  if (bits == 8) return whole(uint8_t{});
  body([bits, mask = static_cast<std::byte>((1 << bits) - 1)](const std::byte* from, int64_t i, std::byte* to,
                                                              int64_t j) {
    std::byte& place = to[j * bits / 8];
    place = (place & ~(mask << (j * bits % 8))) | (from[i * bits / 8] >> (i * bits % 8) & mask) << (j * bits % 8);
  });
}

}  // namespace

PanelLayout layout_for(Format stored, const MatrixKernel& kernel, bool pads_runs) {
  const bool rounds = info(kernel.weights).bits < info(stored).bits;
  const Format format = rounds ? kernel.weights : stored;
  return {format,
          info(format).per_word(),
          kernel.column_alignment,
          kernel.tile_columns,
          pads_runs,
          rounds ? kernel.pack_weights : nullptr};
}

PanelWeights::PanelWeights(const Contraction& shape, Format stored, const PanelLayout& layout, const CpuContext& cpu)
    : cpu_(cpu),
      batch_(shape.batch, &Axis::b),
      depth_(shape.depth, &Axis::b),
      column_step_(shape.columns.b),
      stored_(stored),
      layout_(layout),
      panels_(shape.columns.size, layout.column_alignment, layout.widest),
      run_(layout.pads_runs && shape.depth.back().size % layout.interleave != 0 ? shape.depth.back().size : 1),
      padded_run_(
          layout.pads_runs && shape.depth.back().size % layout.interleave != 0 ? round_up(run_, layout.interleave) : 1),
      rows_(divide_up(depth(), layout.interleave)),
      cell_bytes_(info(layout.format).bytes(layout.interleave)) {}

std::string PanelWeights::packing_name() const {
  return message("{} in {} panels of {}, {} together in runs of {}, from {}, {} and {} by {}", layout_.format,
                 panels_.count(), panels_.width(), layout_.interleave, padded_run_ == 1 ? 0 : run_, batch_.text(),
                 depth_.text(), panels_.total(), panels_.total() == 1 ? 1 : column_step_);
}

int64_t PanelWeights::exact_count() const {
  return stored_ == layout_.format ? batch_.count() * depth_.count() * panels_.total() : 0;
}

bool PanelWeights::has_plain_words() const {
  const int64_t count = layout_.interleave;
  return stored_ == layout_.format && cell_bytes_ == kFloatBytes && batch_.is_linear() && batch_.step() % count == 0 &&
         depth_.is_linear() && depth_.step() == 1 && padded_run_ == 1 && depth_.count() % count == 0 &&
         column_step_ % count == 0;
}

template <class Move>
void PanelWeights::each_weight(int64_t entry, int64_t panel, const Move& move) const {
  constexpr int64_t kDepths = 64;
  std::array<int64_t, kDepths> plain{};
  std::array<int64_t, kDepths> packed{};
  const int64_t interleave = layout_.interleave;
  for (int64_t first = 0; first < depth_.count(); first += kDepths) {
    const int64_t count = std::min(kDepths, depth_.count() - first);
    depth_.list({first, first + count}, plain.data());
    for (int64_t i = 0; i < count; ++i) {
      const int64_t k = (first + i) / run_ * padded_run_ + (first + i) % run_;
      packed[i] = k / interleave * interleave * panels_.padded(panel) + k % interleave;
    }
    int64_t start = plain_offset(entry, panel, 0);
    for (int64_t column = 0; column < panels_.columns(panel); ++column, start += column_step_) {
      for (int64_t i = 0; i < count; ++i) move(start + plain[i], packed[i] + column * interleave);
    }
  }
}

void PanelWeights::pack_panel(const std::byte* plain, int64_t entry, int64_t panel, std::byte* to) const {
  const auto* words = reinterpret_cast<const float*>(plain);
  if (layout_.format == Format::Float32 || layout_.round != nullptr)
    return pack_block(plain, entry, panel, {0, depth_.count()}, to);
  if (has_plain_words()) {
    const int64_t step = column_step_ / layout_.interleave;
    return cpu_.micro->copy_block({words + plain_offset(entry, panel, 0) / layout_.interleave, 1, step, rows_,
                                   panels_.columns(panel), reinterpret_cast<float*>(to), panels_.padded(panel), true});
  }
  std::fill_n(to, rows_ * panels_.padded(panel) * cell_bytes_, std::byte{});
  with_copy_of(info(stored_).bits, [&](const auto& copy) {
    each_weight(entry, panel, [&](int64_t i, int64_t j) { copy(plain, i, to, j); });
  });
}

void PanelWeights::pack_panels(const std::byte* plain, Range panels, std::byte* packed) const {
  cpu_.split(panels.size(), static_cast<double>(panels.size() * panels_.width() * rows_), [&](Range range, int) {
    for (int64_t i = panels.begin + range.begin; i < panels.begin + range.end; ++i) {
      const int64_t entry = i / panels_.count();
      const int64_t panel = i % panels_.count();
      pack_panel(plain, entry, panel, packed + packed_offset(entry, panel, 0));
    }
  });
}

void PanelWeights::pack(const std::byte* plain, std::byte* packed) const {
  pack_panels(plain, {0, batch_.count() * panels_.count()}, packed);
}

void PanelWeights::pack_in_order(const std::byte* plain, std::byte* packed,
                                 const std::function<void(int64_t)>& done) const {
  constexpr int64_t kRoundBytes = int64_t{4} << 20;
  const bool is_in_order =
      column_step_ == depth_.count() &&
      (batch_.count() == 1 || (batch_.is_linear() && batch_.step() == column_step_ * panels_.total()));
  if (!is_in_order) return pack(plain, packed);
  const int64_t count = batch_.count() * panels_.count();
  const int64_t step = divide_up(kRoundBytes, packed_bytes() / count);
  for (int64_t first = 0; first < count; first += step) {
    if (first > 0) done(info(stored_).bytes(plain_offset(first / panels_.count(), first % panels_.count(), 0)));
    pack_panels(plain, {first, std::min(first + step, count)}, packed);
  }
}

void PanelWeights::unpack(const std::byte* packed, std::byte* plain) const {
  cpu_.split(batch_.count() * panels_.count(), static_cast<double>(exact_count()), [&](Range range, int) {
    for (int64_t number = range.begin; number < range.end; ++number) {
      const int64_t entry = number / panels_.count();
      const int64_t panel = number % panels_.count();
      const std::byte* from = packed + packed_offset(entry, panel, 0);
      if (has_plain_words()) {
        const int64_t step = column_step_ / layout_.interleave;
        cpu_.micro->copy_block(
            {reinterpret_cast<const float*>(from), 1, panels_.padded(panel), panels_.columns(panel), rows_,
             reinterpret_cast<float*>(plain) + plain_offset(entry, panel, 0) / layout_.interleave, step});
        continue;
      }
      with_copy_of(info(stored_).bits, [&](const auto& copy) {
        each_weight(entry, panel, [&](int64_t i, int64_t j) { copy(from, j, plain, i); });
      });
    }
  });
}

void PanelWeights::read_column(const std::byte* packed, int64_t column, std::byte* to) const {
  const int64_t panel = column / panels_.width();
  copy_run(kFloatBytes, rows_, packed + packed_offset(0, panel, 0) + (column - panels_.first(panel)) * kFloatBytes,
           panels_.padded(panel), to, 1);
}

PackedPanel PanelWeights::panel_of(const Weights& packed, const WeightType& type, int64_t entry, int64_t panel) const {
  PackedPanel result{packed.values + packed_offset(entry, panel, 0), layout_.format, panels_.padded(panel)};
  if (type.group_size == 0) return result;
  const int64_t offset =
      info(type.scale_format)
          .bytes((entry * panels_.padded_columns() + panels_.first(panel)) * (depth() / type.group_size));
  result.group_size = type.group_size;
  result.scale_format = type.scale_format;
  result.scales = packed.scales + offset;
  if (packed.zero_points != nullptr) result.zero_points = packed.zero_points + offset;
  return result;
}

std::optional<int64_t> PanelWeights::plain_stride() const {
  const bool fits = stored_ == Format::Float32 && layout_.format == Format::Float32 && column_step_ == 1 &&
                    panels_.total() == panels_.padded_columns() && depth_.is_linear();
  return fits ? std::optional(depth_.step()) : std::nullopt;
}

void PanelWeights::sum_columns(const std::byte* packed, std::byte* sums) const {
  std::fill_n(sums, column_sums_bytes(), std::byte{});
  const std::vector<float> ones(round_up(depth(), kMaxLanes), 1);
  cpu_.split(batch_.count() * panels_.count(), static_cast<double>(packed_bytes()) / 8, [&](Range range, int) {
    for (int64_t i = range.begin; i < range.end; ++i) {
      const int64_t entry = i / panels_.count();
      const int64_t panel = i % panels_.count();
      std::array<float, kMaxPanelWidth> totals{};  // exact, since the depth is limited
      cpu_.micro->multiply_row({panel_of({packed}, {}, entry, panel), ones.data(), depth(), totals.data()});
      std::transform(totals.begin(), totals.begin() + panels_.columns(panel),
                     reinterpret_cast<int32_t*>(sums) + entry * panels_.total() + panels_.first(panel),
                     [](float total) { return static_cast<int32_t>(total); });
    }
  });
}

void PanelWeights::copy_rows(const std::byte* plain, int64_t entry, int64_t panel, Range depths, float* to) const {
  const int64_t width = panels_.padded(panel);
  depth_.each_run(depths, [&](int64_t k, int64_t count) {
    copy_as_floats(*cpu_.micro, stored_, after_numbers(stored_, plain, plain_offset(entry, panel, k)),
                   {nullptr, depth_.step(), column_step_, count, panels_.columns(panel),
                    to + (k - depths.begin) * width, width, true});
  });
}

void PanelWeights::pack_block(const std::byte* plain, int64_t entry, int64_t panel, Range depths, void* to) const {
  auto* words = static_cast<float*>(to);
  if (layout_.round == nullptr) return copy_rows(plain, entry, panel, depths, words);
  constexpr int64_t kRows = 64;
  alignas(kCacheLine) float rows[kRows * kMaxPanelWidth];
  const int64_t width = panels_.padded(panel);
  for (int64_t k = depths.begin; k < depths.end; k += kRows, words += kRows / layout_.interleave * width) {
    const Range some{k, std::min(k + kRows, depths.end)};
    copy_rows(plain, entry, panel, some, rows);
    layout_.round({rows, width}, some.size(), width, words);
  }
}

Prefetch PanelWeights::plain_source(const std::byte* plain, int64_t entry, int64_t panel, Range depths) const {
  if (!depth_.is_linear()) return {};
  const int64_t bytes = info(stored_).bytes(1);
  const std::byte* first = plain + plain_offset(entry, panel, depths.begin) * bytes;
  const int64_t columns = panels_.columns(panel);
  if (column_step_ == 1) return {first, columns * bytes, depths.size(), depth_.step() * bytes};
  if (depth_.step() != 1 || column_step_ != depth_.count()) return {};
  // The panel's rows are one stretch of memory, of which this block asks for its share.
  return {first + depths.begin * (columns - 1) * bytes, depths.size() * columns * bytes};
}

std::shared_ptr<const Packer> group_packer(const Sizes& shape, const Sizes& strides, Format format,
                                           const CpuContext& cpu) {
  const MatrixKernel& kernel = cpu.micro->float_kernel();
  const size_t last = shape.size() - 1;
  return std::make_shared<const PanelWeights>(
      Contraction{.batch = {{.size = last > 1 ? shape[0] : 1, .b = strides[0]}},
                  .depth = {{.size = shape[last - 1], .b = strides[last - 1]}},
                  .columns = {.size = shape[last], .b = strides[last]}},
      format, PanelLayout{format, 1, kernel.column_alignment, kernel.tile_columns}, cpu);
}

}  // namespace kiln::kernels
