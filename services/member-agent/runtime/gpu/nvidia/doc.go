// Package nvidia drives NVIDIA's cards through NVML and CUDA, which it loads at run time and without cgo.
package nvidia
