// The headers of src/math and the files of kernels/, as text.
#pragma once

#include <string_view>

namespace moefuse::metal {

extern const std::string_view kPortableText;
extern const std::string_view kScoresText;
extern const std::string_view kActivationText;
extern const std::string_view kNumbersText;
extern const std::string_view kRouteText;
extern const std::string_view kActivateText;
extern const std::string_view kReduceText;

}  // namespace moefuse::metal
