"""Linear, attention, norm and token choice for each device, behind `interface.Kernels`."""
