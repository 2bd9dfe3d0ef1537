"""The share of a model's samples that a classifier of real images gives the label asked for.

    python benchmarks/label_accuracy.py runs/dit [--data=fashion_mnist] [--num=1000]

The classifier is a support vector machine on pixels. Its accuracy on real images that it has not
seen is printed too, as the yardstick.
"""

import argparse

import numpy as np
from sklearn import decomposition, pipeline, svm

import diffuse
from diffuse import data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+")
    parser.add_argument("--data", default="fashion_mnist")
    parser.add_argument("--num", type=int, default=1000)
    parser.add_argument("--guidance", type=float, help="By default, the model's own.")
    args = parser.parse_args()

    models = {name: diffuse.load(name) for name in args.models}
    height, width, channels = models[args.models[0]].description.image_shape
    dataset = data.open_dataset(args.data, image_size=(height, width), channels=channels)
    real = dataset.read(np.random.default_rng(0).permutation(len(dataset))[:10_000])
    x, y = real["image"].reshape(len(real["image"]), -1) / 255, real["label"]
    split = len(y) // 5
    classifier = pipeline.make_pipeline(decomposition.PCA(100, random_state=0), svm.SVC(C=10))
    classifier.fit(x[split:], y[split:])
    print(f"unseen real images: {classifier.score(x[:split], y[:split]):.1%}")
    for name, model in models.items():
        images = model.sample(args.num, guidance=args.guidance).reshape(args.num, -1) / 255
        print(
            f"{name}: {classifier.score(images, np.arange(args.num) % len(model.class_names)):.1%}"
        )


if __name__ == "__main__":
    main()
