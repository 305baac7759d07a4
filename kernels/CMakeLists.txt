cmake_minimum_required(VERSION 3.18)
project(specdecode_kernels LANGUAGES CXX)
