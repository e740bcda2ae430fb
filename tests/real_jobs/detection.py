"""A torchvision detector, on images of varying size with varying numbers of boxes."""

import torch
from torch import nn
from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn


def sample(height: int, width: int, boxes: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    corners = torch.rand(boxes, 2) * torch.tensor([width, height]) / 2
    target = {
        "boxes": torch.cat([corners, corners + 20 + torch.rand(boxes, 2) * 60], 1).cuda(),
        "labels": torch.randint(1, 5, (boxes,)).cuda(),
    }
    return torch.rand(3, height, width).cuda(), target


def detector() -> tuple[list, nn.Module]:
    model = fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None, num_classes=5, box_batch_size_per_image=32, rpn_score_thresh=0.0
    ).cuda()
    optimizer, results = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9), []
    for sizes in ([(200, 200, 3)], [(180, 330, 40), (200, 260, 1)], [(340, 190, 12)]):
        images, targets = zip(*(sample(*size) for size in sizes), strict=True)
        loss = sum(model(images, targets).values())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        results.append(loss.detach())
    with torch.no_grad():
        (found,) = model.eval()([sample(240, 300, 1)[0]])
    assert len(found["boxes"]) > 0
    return [*results, *found.values()], model
