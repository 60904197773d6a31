// opencv_dpm MODEL IMAGE THREADS: for each line read, prints how many detections score above 0.
#include <algorithm>
#include <iostream>
#include <opencv2/dpm.hpp>
#include <opencv2/imgcodecs.hpp>

int main(int, char** arguments) {
  cv::setNumThreads(std::stoi(arguments[3]));
  const auto detector = cv::dpm::DPMDetector::create({arguments[1]});
  const cv::Mat image = cv::imread(arguments[2]);
  for (std::string line; std::getline(std::cin, line);) {
    cv::Mat pixels = image.clone();  // `detect` converts it in place
    std::vector<cv::dpm::DPMDetector::ObjectDetection> found;
    detector->detect(pixels, found);
    std::cout << std::ranges::count_if(found, [](auto& one) { return one.score > 0; }) << std::endl;
  }
}
