"""(batch, channels, length, width) and options, for the kernels whose weights stay resident."""

# Each way to cut, read and store a tile.
IN_16_BITS = {
    "aligned": ((2, 64, 264, 3), dict(padding=(1, 1))),
    "odd": ((3, 45, 131, 3), dict(outs=51, padding=(2, 0))),
    "even": ((2, 22, 202, 2), dict(outs=38, padding=(0, 5))),
    "shared taps": ((2, 29, 256, 7), dict(outs=20, padding=(3, 3))),
    "shared short rows": ((19, 60, 11, 4), dict(outs=13, padding=(3, 0))),
    "many taps": ((1, 32, 701, 11), dict(dilation=5, padding=(25, 25))),
    "short rows": ((41, 24, 12, 3), dict(outs=9, padding=(1, 1))),
    "short strided rows": ((23, 9, 13, 5), dict(outs=16, stride=3, padding=(4, 1))),
    "strided": ((2, 16, 400, 4), dict(outs=32, stride=2, padding=(2, 1))),
    "phases without taps": ((2, 32, 600, 3), dict(outs=48, stride=5, padding=(1, 0))),
    "dilated": ((1, 48, 2048, 3), dict(outs=24, dilation=128, padding=(128, 128))),
    "causal dilated": ((1, 27, 2047, 3), dict(dilation=128, padding=(256, 0))),
    "whole sets": ((2, 96, 136, 5), dict(groups=6, padding=(2, 2))),
    "ragged sets": ((2, 80, 253, 3), dict(groups=2, outs=48, padding=(1, 1))),
    "tiles of padding": ((2, 31, 451, 3), dict(padding=(1, 550))),
    "activated": ((2, 16, 136, 3), dict(outs=40, padding=(1, 1), activation="relu")),
}
# Each way to stage, multiply and store one.
IN_TF32 = {
    "most sums": ((2, 64, 264, 3), dict(outs=128, dilation=2, padding=(2, 2))),
    "dilated": ((1, 40, 1028, 3), dict(outs=72, dilation=129, padding=(258, 0))),
    "many taps": ((2, 28, 444, 11), dict(outs=60, padding=(5, 5))),
    "one tap": ((2, 100, 392, 1), dict(outs=128)),
    "no tap at the centre": ((2, 32, 384, 2), dict(outs=64, dilation=12, padding=(6, 6))),
    "sets": ((2, 96, 388, 5), dict(groups=3, outs=180)),
    "tiles of padding": ((2, 32, 512, 3), dict(outs=88, padding=(1, 133))),
    "activated": ((2, 48, 516, 3), dict(outs=40, padding=(1, 1), activation="relu")),
}
