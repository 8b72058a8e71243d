from spatialvar_cuda.pose import PoseModel, draw_pose

model = PoseModel.load("spatial-0.pt")  # runs no code from the file
box = (20, 15, 90, 150)  # x, y, width, height
dist = model.predict("photo.jpg", box)  # a Gaussian: mean (28,), covariance (28, 28)
fixed = model.predict("photo.jpg", box, known={"left_wrist": (88, 40)})  # through condition
draw_pose("photo.jpg", model.skeleton, fixed.mean, fixed.covariance_matrix).save("pose.png")

import spatialvar_cuda as sv
from spatialvar_cuda.pose import HourglassConfig, PoseHead, StackedHourglass

config = HourglassConfig()  # the paper's size
hourglass = StackedHourglass(config)
layer = sv.SpatialVariance(hourglass, 64, 28, head=PoseHead(config), at=hourglass.point)

from spatialvar_cuda.pose import Augmentation, Crops, PoseModel, heatmap_loss, read_lsp

model, crops = PoseModel(), Crops(read_lsp("DATA/pose/lsp"))
images, joints = crops.batch([0, 1], Augmentation(), seed=(0,))  # joints in heatmap pixels
dist = model(images)
loss = heatmap_loss(dist.extras[0], joints) - 2 * dist.log_prob(joints.flatten(1))
loss.mean().backward()
