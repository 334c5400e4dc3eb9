// One thread for each element of the output: the grid is (H, T).
kernel void moefuse_reduce(
    device const Value* values [[buffer(0)]], device const Weight* weights [[buffer(1)]],
    device Out* out [[buffer(2)]], constant int64_t& values_stride [[buffer(3)]],
    constant int64_t& weights_stride [[buffer(4)]], constant int64_t& out_stride [[buffer(5)]],
    constant int64_t& slot_stride [[buffer(6)]], constant int64_t& slots [[buffer(7)]],
    uint2 position [[thread_position_in_grid]]) {
  const int64_t column = position.x;
  const int64_t token = position.y;
  float sum = 0.0F;
  for (int64_t slot = 0; slot < slots; ++slot) {
    sum += load(weights + token * weights_stride + slot) *
           load(values + token * values_stride + slot * slot_stride + column);
  }
  store(out + token * out_stride + column, sum);
}
