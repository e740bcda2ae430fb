"""The computing mode: PyTorch's operators give real values, and the machine sees their accesses.

`operators` takes the place of each CUDA kernel, `on_host` computes its values with the CPU's, and
`machine` queues its reads and writes. docs/simulator.md describes the mode.
"""
