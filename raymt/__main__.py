from raymt.cli.main import main

main()
