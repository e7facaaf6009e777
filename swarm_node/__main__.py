from swarm_node.cli.main import main

main()
