import graphlib

import grimp


def test_modules_have_no_import_cycle():
    """Imports inside functions count. The package itself is exempt, because it imports its public names lazily."""
    graph = grimp.build_graph("mlcli", exclude_type_checking_imports=True, cache_dir=None)
    modules = graph.modules - {"mlcli"}
    dependencies = {module: graph.find_modules_directly_imported_by(module) & modules for module in modules}
    assert set(graphlib.TopologicalSorter(dependencies).static_order()) == modules
