from swarm_node.cli.main import bootstrap

bootstrap()
