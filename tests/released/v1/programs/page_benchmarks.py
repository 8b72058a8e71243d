def test_jacobian_gram(race, device):
    jacobian = torch.randn(32, 9, 64, device=device)
    peers = {"bmm": lambda: jacobian @ jacobian.mT}
    race("jacobian_gram", "B=32", lambda: sv.jacobian_gram(jacobian), peers, targets=[Target(1)])
