// One thread for each element: the grid is (I, T).
kernel void moefuse_activate(device const Gate* gate [[buffer(0)]],
                             device const Up* up [[buffer(1)]], device Out* out [[buffer(2)]],
                             constant int64_t& gate_stride [[buffer(3)]],
                             constant int64_t& up_stride [[buffer(4)]],
                             constant int64_t& out_stride [[buffer(5)]],
                             uint2 position [[thread_position_in_grid]]) {
  const int64_t column = position.x;
  const int64_t token = position.y;
  const math::ActivationParams params = {kAlpha, kUpBias, kHasClamp, kClamp, kClampAfter};
  store(out + token * out_stride + column,
        math::activate(load(gate + token * gate_stride + column),
                       load(up + token * up_stride + column), params));
}
