"""ResNet-18 with timm's published weights, but without timm, which needs torchvision."""

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn


def convolution(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = convolution(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = convolution(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        shortcut = convolution(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def resnet18():
    model = nn.Sequential()
    model.conv1, model.bn1 = convolution(3, 64, 7, 2), nn.BatchNorm2d(64)
    model.relu, model.pool = nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    for number, width in enumerate((64, 128, 256, 512), 1):
        blocks = Block(max(width // 2, 64), width), Block(width, width)
        model.add_module(f"layer{number}", nn.Sequential(*blocks))
    model.mean, model.flat, model.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model
