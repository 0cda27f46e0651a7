import onnx2mnn
from tests.support import model_of


def test_the_nodes_and_ops_of_branches_are_counted(tmp_path):
    def conversion(branch):
        text = f"""g (bool c, float[3] x) => (float[3] y) {{
            y = If (c) <then_branch = t () => (float[3] a) {{ {branch} }},
                        else_branch = e () => (float[3] b) {{ b = Cos (x) }}>
        }}"""
        return onnx2mnn.convert(model_of(text), tmp_path / "model.mnn")

    short, long = conversion("a = Sin (x)"), conversion("s = Sin (x) a = Sin (s)")
    assert (short.source_nodes, long.source_nodes) == (3, 4)
    assert long.ops == short.ops + 1
