"""The passes of the heavy ops: arrays in and arrays out, with no validation.

`portable` is right everywhere and tuned for accelerators, and `cpu`, `gpu` and `tpu` hold the forms
for one back end. The modules beside them are single steps that pick their own form, and what the
libraries' kernels share.
"""
