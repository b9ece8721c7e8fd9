"""The shapes of the parameters that the benchmarks step. The kernels were tuned on the first four alone."""

from dwindle.study.network import ShakeShake


def linear(inputs, outputs):
    return [(outputs, inputs), (outputs,)]


def norm(width):
    return [(width,), (width,)]


def transformer(width, layers):
    attention = [*norm(width), *linear(width, 3 * width), *linear(width, width)]
    return [*attention, *norm(width), *linear(width, 4 * width), *linear(4 * width, width)] * layers + norm(width)


def gpt2(width, layers):
    return [(50_257, width), (1024, width), *transformer(width, layers)]


def vit(width, layers):
    return [
        (1, 1, width),
        (1, 197, width),
        (width, 3, 16, 16),
        (width,),
        *transformer(width, layers),
        *linear(width, 1000),
    ]


def t5(width, layers):
    attention, feed = [(width, width)] * 4 + [(width,)], [(4 * width, width), (width, 4 * width), (width,)]
    return [(32_128, width), (32, 8), (32, 8), *(attention + feed) * layers, *(attention * 2 + feed) * layers]


def convnext(width, depths):
    shapes = [(width, 3, 4, 4), (width,), *norm(width)]
    for stage, depth in enumerate(depths):
        w = width << stage
        shapes += [*norm(w // 2), (w, w // 2, 2, 2), (w,)] if stage else []
        shapes += [(w, 1, 7, 7), (w,), *norm(w), *linear(w, 4 * w), *linear(4 * w, w), (w,)] * depth
    return [*shapes, *norm(w), *linear(w, 1000)]


TUNED = {
    "MLP": lambda: [*linear(64, 64), *linear(64, 20), *linear(20, 10)],
    "LoRA": lambda: [(8, 1024)] * 336,
    "Shake-Shake": lambda: [tuple(p.shape) for p in ShakeShake(depth=26, width=64).parameters()],
    "GPT-2": lambda: gpt2(768, 12),
}
UNTUNED = {
    "ViT": lambda: vit(384, 12),
    "T5": lambda: t5(512, 6),
    "ConvNeXt": lambda: convnext(96, (3, 3, 9, 3)),  # Kept in channels_last.
    "embedding": lambda: [(100_000, 256)],
    "tiny": lambda: [(1 + i % 61,) for i in range(5000)],
    "experts": lambda: [*linear(128, 512), *linear(512, 128)] * 64,  # A quarter of them get gradients at each step.
    "heads": lambda: [(16, 16)] * 1500,  # 12 of them get a gradient at each step.
}
TENFOLD = {
    "ViT x10": lambda: vit(896, 23),
    "T5 x5": lambda: t5(1024, 9),
    "ConvNeXt x10": lambda: convnext(232, (3, 3, 27, 3)),
    "embedding x10": lambda: [(1_000_000, 256)],
    "tiny x10": lambda: [(1 + i % 61,) for i in range(50_000)],
    "experts x10": lambda: [*linear(128, 512), *linear(512, 128)] * 640,
}
MODELS = TUNED | UNTUNED | TENFOLD | {"1B": lambda: gpt2(2048, 18)}
