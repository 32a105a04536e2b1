"""Models with a fault in one layer. Importing this file needs no framework."""


def resnet18():
    import torchvision

    model = torchvision.models.resnet18()
    model.layer3[1].conv2.weight.register_hook(lambda gradient: 1.001 * gradient)
    return model


def mobilenet_v2():
    import paddle

    model = paddle.vision.models.mobilenet_v2()
    model.features[7].conv[1][2] = paddle.nn.ReLU()
    return model


def mobilenet_v3_small():
    import paddle

    model = paddle.vision.models.mobilenet_v3_small()
    gate = model.blocks[4].mid_se
    gate.scale_activation = paddle.nn.Sigmoid()
    return model


def small():
    from small_paddle import slow_head

    return slow_head()
