def test_values(run_ranks):
    def work():
        from jflow.core.tensor import wrap
        from jflow.parallel import collectives

        rank = flow.env.get_rank()
        for device in ("cpu", "cuda"):
            x, y = flow.ones(3, device=device) * rank, flow.tensor([rank, 2**40], device=device)
            a, b = map(wrap, collectives.all_reduce([x._read(), y._read()]))
            assert a.tolist() == [1, 1, 1] and b.tolist() == [1, 2**41]
            a, b = map(wrap, collectives.broadcast([x._read(), y._read()], 1))
            assert a.tolist() == [1, 1, 1] and b.tolist() == [1, 2**40]
        assert str(a.device) == f"cuda:{rank}"

    done = run_ranks(work, 2)
    print(done.stdout, done.stderr)
