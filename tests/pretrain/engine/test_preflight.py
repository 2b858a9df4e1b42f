from mallam.pretrain.drill.preflight import nccl_transports

# Made from the format strings of NCCL 2.28.
LOG = """
a:1:2 [0] NCCL INFO NET/Socket : Using [0]eth0:10.0.0.1<0>
a:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read
a:1:2 [0] NCCL INFO Channel 01 : 0[0] -> 2[2] via SHM/direct/direct
a:1:2 [0] NCCL INFO Channel 02/0 : 0[0] -> 8[0] [send] via NET/{}
"""


def test_the_transport_is_the_one_that_nccls_channels_took():
    assert nccl_transports(LOG.format("IB/3(1)/GDRDMA")) == {"P2P", "SHM", "NET/IB/GDRDMA"}
    assert nccl_transports(LOG.format("Socket/0")) == {"P2P", "SHM", "NET/Socket"}
    assert "NET/AWS Libfabric/GDRDMA" in nccl_transports(LOG.format("AWS Libfabric/0/GDRDMA"))
